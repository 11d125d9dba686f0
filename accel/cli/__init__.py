"""The `accel` command. Commands import torch when they run, so that help is quick."""
