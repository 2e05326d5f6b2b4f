//! Messages that a consumer has fetched ahead and not yet seen.
