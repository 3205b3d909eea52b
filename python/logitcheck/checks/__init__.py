"""One file or folder for each question. A check picks inputs, calls what is below, and returns a `Result`."""
