"""`AutoResume.fit`. `phase.py` runs one call of it: `training.py` saves as it trains, and `rewinding.py` leads a
restarted call to its saved position first. `state.py` says what a save holds, and `store.py` keeps the folder.

Winding calls no callback. `steering.py` and `batch_draws.py` record what callbacks did to the data, so that it can be
repeated, and `bookmarks.py` lets it skip earlier epochs.
"""
