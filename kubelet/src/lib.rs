//! Turns pod specs into containers and reports on them.
