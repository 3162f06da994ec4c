"""Pure functions that turn measurements and facts about the job into advice for the user."""
