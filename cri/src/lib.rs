//! The typed container runtime client and its event stream.
