"""Each op's own cases. Those that all ops share are in the folder above."""
