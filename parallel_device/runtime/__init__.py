"""One step across devices: rendezvous, mailboxes, diagnosis, and the threads that run it."""
