//! Consumers that crash, hang or search a large queue.
