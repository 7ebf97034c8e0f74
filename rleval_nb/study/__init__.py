"""Groups of runs: finding them, scoring them at one step, and the statistics that compare them. No torch."""
