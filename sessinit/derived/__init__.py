"""Sources that are made from others: live models, averages and merged adapters."""
