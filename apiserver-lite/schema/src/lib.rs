//! What each resource looks like: decoding, patches, field ownership and OpenAPI.
