"""What each torch call becomes for a stack of clients: its way forward, and its way back."""
