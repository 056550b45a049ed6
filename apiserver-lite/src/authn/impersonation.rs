//! Acting as another user, through the `Impersonate-*` headers.

use http::HeaderMap;
use keelson_resources::{Access, User};
use percent_encoding::percent_decode_str;

use super::Identity;
use crate::status::{Result, Status};

/// The user that the headers ask for, as they give it. They are removed.
pub(crate) fn take(headers: &mut HeaderMap) -> Result<Option<User>> {
    match take_headers(headers) {
        Some(asked) if asked.name.is_empty() => {
            Err(Status::bad_request("requested groups, a UID or extra fields without impersonating a user"))
        }
        asked => Ok(asked),
    }
}

fn account(user: &User) -> Option<(&str, &str)> {
    user.name.strip_prefix("system:serviceaccount:")?.split_once(':')
}

/// One for each part of the identity, and all are needed.
pub(crate) fn permissions(asked: &User) -> Vec<Access<'_>> {
    let impersonate = Access { verb: "impersonate", ..Access::default() };
    let mut needed = vec![match account(asked) {
        Some((namespace, name)) => Access { resource: "serviceaccounts", namespace, name, ..impersonate },
        None => Access { resource: "users", name: &asked.name, ..impersonate },
    }];
    needed.extend(asked.groups.iter().map(|name| Access { resource: "groups", name, ..impersonate }));
    let group = "authentication.k8s.io";
    if !asked.uid.is_empty() {
        needed.push(Access { group, resource: "uids", name: &asked.uid, ..impersonate });
    }
    for (subresource, values) in &asked.extra {
        needed.extend(values.iter().map(|name| Access {
            group,
            resource: "userextras",
            subresource,
            name,
            ..impersonate
        }));
    }
    needed
}

/// Adds the groups that come with the identity.
pub(crate) fn complete(asked: User) -> User {
    let unauthenticated = "system:unauthenticated";
    let groups = match account(&asked) {
        Some((namespace, name)) if asked.groups.is_empty() => User::service_account(namespace, name).groups,
        _ if asked.is_in(unauthenticated) => asked.groups.clone(),
        _ if asked.name == "system:anonymous" => [asked.groups.as_slice(), &[unauthenticated.into()]].concat(),
        _ => User::authenticated(&asked.name, asked.groups.iter().map(String::as_str)).groups,
    };
    User { groups, ..asked }
}

fn take_headers(headers: &mut HeaderMap) -> Option<User> {
    let names: Vec<_> = headers.keys().filter(|name| name.as_str().starts_with("impersonate-")).cloned().collect();
    let mut asked: Option<User> = None;
    for name in names {
        let user = asked.get_or_insert_default();
        for value in headers.get_all(&name) {
            let value = String::from_utf8_lossy(value.as_bytes()).into_owned();
            match name.as_str() {
                "impersonate-user" => user.name = value,
                "impersonate-uid" => user.uid = value,
                "impersonate-group" => user.groups.push(value),
                other => {
                    if let Some(key) = other.strip_prefix("impersonate-extra-") {
                        user.extra.entry(percent_decode_str(key).decode_utf8_lossy().into()).or_default().push(value);
                    }
                }
            }
        }
        headers.remove(name);
    }
    asked
}

#[cfg(test)]
mod tests {
    use super::*;

    fn headers(pairs: &[(&'static str, &str)]) -> HeaderMap {
        pairs.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect()
    }

    #[test]
    fn a_service_account_brings_its_groups() {
        let mut headers = headers(&[("impersonate-user", "system:serviceaccount:ns:robot")]);
        let user = complete(take(&mut headers).unwrap().unwrap());
        assert_eq!(user.groups, ["system:serviceaccounts", "system:serviceaccounts:ns", "system:authenticated"]);
        assert!(headers.is_empty());
    }

    #[test]
    fn each_part_of_the_identity_needs_its_own_permission() {
        for part in ["impersonate-group", "impersonate-uid", "impersonate-extra-scopes"] {
            let asked = take(&mut headers(&[("impersonate-user", "ann"), (part, "x")])).unwrap().unwrap();
            assert_eq!(
                permissions(&asked).iter().map(|access| access.name).collect::<Vec<_>>(),
                ["ann", "x"],
                "{part}"
            );
            assert!(take(&mut headers(&[(part, "x")])).is_err(), "{part} without a user");
        }
    }
}
