"""One model of cost: what a job will take, before it runs and while it does."""
