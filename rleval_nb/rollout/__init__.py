"""The episode loop and its rules. It knows no kind of agent or env, no thread and no view."""
