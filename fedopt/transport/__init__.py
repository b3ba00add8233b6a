"""What a server and its clients exchange, and what each makes of it. No module here opens a socket."""
