//! How a component talks to the API: connection, watches, work queues, events, leases.
