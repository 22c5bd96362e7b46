"""The operations: each checks a call once, plans it, and then only launches."""
