"""Fan-outs: starting one, following it, and sending its `then`."""
