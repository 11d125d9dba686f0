"""The `server` part: real SGLang servers, on a machine that may lack SGLang and a network."""
