"""Tables, verdicts and HTML: pure functions of saved results."""
