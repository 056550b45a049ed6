//! Probes and hooks: [`Handler`] makes one check, and [`Schedule`] turns many into a verdict.

mod grpc;
mod handler;
mod http;
mod schedule;

pub(crate) use handler::{Check, Handler, Target};
pub(crate) use schedule::Schedule;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ProbeKind {
    Startup,
    Readiness,
    Liveness,
}

impl ProbeKind {
    /// As events and metrics spell it.
    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Startup => "Startup",
            Self::Readiness => "Readiness",
            Self::Liveness => "Liveness",
        }
    }
}
