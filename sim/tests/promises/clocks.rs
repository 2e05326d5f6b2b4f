//! The time for which an agent was off, under right and wrong clocks.
