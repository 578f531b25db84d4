"""Where records are kept: the formats, their readers and writers, and the migrations."""
