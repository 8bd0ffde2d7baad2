"""An audit: plan, run the engine, aggregate, form the verdict, and apply the gates."""
