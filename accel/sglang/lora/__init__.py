"""SGLang's LoRA adapters (Hu et al., 2021), on our layers and with our drafts."""
