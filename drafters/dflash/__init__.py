"""The DFlash block drafter (arXiv 2602.06036): one pass over masks drafts a whole block."""
