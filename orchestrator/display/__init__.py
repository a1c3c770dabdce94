"""Works out what people are shown, for the command line and the console to format."""
