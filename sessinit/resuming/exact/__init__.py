"""`AutoResume.fit`. `phase.py` runs one call of it: `training.py` saves as it trains, and `rewinding.py` leads a
restarted call to its saved position first. `state.py` says what a save holds, and `store.py` keeps the folder."""
