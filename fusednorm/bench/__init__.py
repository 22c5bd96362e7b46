"""fusednorm-bench. The command and its config keys are public; these modules are not."""
