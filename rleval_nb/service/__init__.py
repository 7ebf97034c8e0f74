"""From a request to a published result: the wiring between workers, diagnosis and the run."""
