"""TIDE (RightNow AI): small routers let a token leave the model before its last layer."""
