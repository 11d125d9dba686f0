"""Whether a release of SGLang has what each feature needs. Nothing here imports SGLang."""
