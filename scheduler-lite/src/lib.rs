//! The scheduler: filter, score, preempt, bind.
