"""The run folder: its layout and formats. Nothing here unpickles."""
