//! Nothing fills a site, or stays at a relay, for good.
