"""What the commands do apart from Ray: check a request, create a run, train a trial, evaluate and predict."""
