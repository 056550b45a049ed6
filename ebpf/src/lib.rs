//! The compiled kernel programs and the map types that they share with the proxy.
