"""Options, and what a checkpoint's JSON files say."""
