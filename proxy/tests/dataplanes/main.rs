//! One suite for every dataplane, written against the trait, with real packets.
//!
//! Each test gets a [`lab::Lab`]: a node, three pods and an outside host in namespaces of its own. It runs as root, and
//! needs iproute2, iptables and nftables. To test another mode, add it to `lab::dataplane` and to `every_mode!`.

#![cfg(test)]

/// Makes a test for each mode, named `MODULE::CASE::MODE`, from each function of a lab.
macro_rules! every_mode {
    ($($case:ident),* $(,)?) => {
        $(mod $case {
            in_mode!(ebpf, Ebpf, $case);
            in_mode!(iptables, Iptables, $case);
            in_mode!(nftables, Nftables, $case);
            in_mode!(ipvs, Ipvs, $case);
        })*
    };
}

macro_rules! ebpf_only {
    ($($case:ident),* $(,)?) => {
        $(mod $case {
            in_mode!(ebpf, Ebpf, $case);
        })*
    };
}

macro_rules! in_mode {
    ($name:ident, $mode:ident, $case:ident) => {
        #[test]
        fn $name() {
            crate::lab::run(keelson_dataplane::Mode::$mode, super::$case);
        }
    };
}

mod ebpf;
mod flows;
mod ipvs;
mod lab;
mod lifecycle;
mod policy;
mod programs;
mod services;
mod wire;
