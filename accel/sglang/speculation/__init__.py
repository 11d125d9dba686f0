"""SGLang's own speculative algorithms over our pool. The drafter keeps SGLang's pool."""
