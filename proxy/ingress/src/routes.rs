//! The table that takes a request's host and path to a backend, and a server name to a certificate.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use k8s_openapi::api::networking::v1::{HTTPIngressPath, Ingress, IngressBackend, IngressSpec, IngressTLS};
use keelson_client::Name;
use percent_encoding::percent_decode_str;
use rustls::sign::CertifiedKey;

use crate::backends::{Backend, Backends};
use crate::certificates::Certificate;

/// The host of a rule that names none.
const ANY_HOST: &str = "";

#[derive(Default)]
pub(crate) struct Routes {
    /// By host as an Ingress writes it, so a wildcard is under `*.DOMAIN`.
    sites: HashMap<String, Site>,
    /// The Services that any rule names.
    pub(crate) services: BTreeSet<Name>,
    pub(crate) problems: BTreeSet<Problem>,
}

#[derive(Default)]
struct Site {
    exact: HashMap<Vec<u8>, Route>,
    /// Without a final slash, so the root is empty.
    prefixes: HashMap<Vec<u8>, Route>,
    longest_prefix: usize,
    default: Option<Route>,
    certificate: Option<Arc<CertifiedKey>>,
}

#[derive(Clone)]
pub(crate) struct Route {
    ingress: Name,
    /// `None` if it is of a kind that cannot be served. The path stays taken, and is not left to a wider rule.
    pub(crate) backend: Option<Backend>,
}

/// Something that an Ingress's author should hear of.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Problem {
    pub(crate) ingress: Name,
    pub(crate) reason: &'static str,
    pub(crate) message: String,
}

impl Routes {
    /// Where two Ingresses want the same thing, the older has it.
    pub(crate) fn build(
        mut ingresses: Vec<&Ingress>,
        secrets: &BTreeMap<Name, Certificate>,
        backends: &Backends,
    ) -> Self {
        ingresses.sort_by_key(|ingress| ingress.metadata.creation_timestamp.as_ref().map(|time| time.0));
        let mut routes = Self::default();
        for (name, spec) in ingresses.into_iter().filter_map(|it| Some((Name::of(&it.metadata), it.spec.as_ref()?))) {
            Builder { routes: &mut routes, name, spec, secrets, backends }.add();
        }
        routes
    }

    /// Rules come before default backends, and among each the most specific host comes first.
    pub(crate) fn find(&self, host: &str, path: &str) -> Option<&Route> {
        let (sites, path) = (self.sites_of(host), normalize(path));
        let mut sites = sites.into_iter().flatten();
        sites.clone().find_map(|site| site.find(&path)).or_else(|| sites.find_map(|site| site.default.as_ref()))
    }

    pub(crate) fn certificate(&self, server_name: &str) -> Option<Arc<CertifiedKey>> {
        self.sites_of(server_name).into_iter().flatten().find_map(|site| site.certificate.clone())
    }

    /// A wildcard stands for exactly one label.
    fn sites_of(&self, host: &str) -> [Option<&Site>; 3] {
        let host = host.strip_suffix('.').unwrap_or(host).to_ascii_lowercase();
        let domain = host.split_once('.').filter(|(label, _)| !label.is_empty()).map(|(_, domain)| domain);
        let wildcard = domain.and_then(|domain| self.sites.get(&format!("*.{domain}")));
        [self.sites.get(&host), wildcard, self.sites.get(ANY_HOST)]
    }
}

impl Site {
    fn find(&self, path: &[u8]) -> Option<&Route> {
        let ends = (0..=path.len().min(self.longest_prefix)).rev();
        let mut prefixes =
            ends.filter(|&end| path.get(end).is_none_or(|byte| *byte == b'/')).filter_map(|end| path.get(..end));
        self.exact.get(path).or_else(|| prefixes.find_map(|prefix| self.prefixes.get(prefix)))
    }
}

/// The path as a backend is likely to read it, so that no other spelling of it gets past its rule.
fn normalize(path: &str) -> Vec<u8> {
    let decoded: Vec<u8> = percent_decode_str(path).collect();
    let (mut kept, mut is_folder) = (Vec::new(), false);
    for segment in decoded.split(|byte| *byte == b'/') {
        is_folder = matches!(segment, b"" | b"." | b"..");
        if segment == b".." {
            kept.pop();
        } else if !is_folder {
            kept.push(segment);
        }
    }
    let segments = kept.into_iter().chain(is_folder.then_some(&[][..]));
    segments.flat_map(|segment| b"/".iter().chain(segment)).copied().collect()
}

/// Adds one Ingress.
struct Builder<'a> {
    routes: &'a mut Routes,
    name: Name,
    spec: &'a IngressSpec,
    secrets: &'a BTreeMap<Name, Certificate>,
    backends: &'a Backends,
}

impl<'a> Builder<'a> {
    fn add(mut self) {
        let spec = self.spec;
        for rule in spec.rules.iter().flatten() {
            for path in rule.http.iter().flat_map(|http| &http.paths) {
                self.add_path(rule.host.as_deref().unwrap_or(ANY_HOST), path);
            }
        }
        if let Some(route) = spec.default_backend.as_ref().map(|backend| self.route(backend)) {
            for host in self.own_hosts_and_any() {
                self.site(host).default.get_or_insert_with(|| route.clone());
            }
        }
        spec.tls.iter().flatten().for_each(|tls| self.add_certificate(tls));
    }

    fn own_hosts_and_any(&self) -> Vec<&'a str> {
        self.spec.rules.iter().flatten().filter_map(|rule| rule.host.as_deref()).chain([ANY_HOST]).collect()
    }

    fn add_path(&mut self, host: &str, rule: &HTTPIngressPath) {
        let written = rule.path.as_deref().unwrap_or_default();
        let (route, mut path, site) = (self.route(&rule.backend), normalize(written), self.site(host));
        let entry = if rule.path_type == "Exact" {
            site.exact.entry(path)
        } else {
            path.pop_if(|byte| *byte == b'/');
            site.longest_prefix = site.longest_prefix.max(path.len());
            site.prefixes.entry(path)
        };
        let owner = match entry {
            Entry::Vacant(free) => {
                free.insert(route);
                return;
            }
            Entry::Occupied(taken) if taken.get().backend == route.backend => return,
            Entry::Occupied(taken) => taken.get().ingress.clone(),
        };
        self.report("RuleConflict", format!("{host}{written} is already routed by the Ingress {owner}"));
    }

    fn route(&mut self, backend: &IngressBackend) -> Route {
        let backend = Backend::parse(&self.name.namespace, backend);
        self.routes.services.extend(backend.iter().map(|backend| backend.service.clone()));
        let problem = match &backend {
            Some(backend) => self.backends.port(backend).err(),
            None => Some("a resource backend is not supported; name a Service".into()),
        };
        if let Some(problem) = problem {
            self.report("BadBackend", problem);
        }
        Route { ingress: self.name.clone(), backend }
    }

    fn add_certificate(&mut self, tls: &'a IngressTLS) {
        // An entry without a Secret counts on a certificate that another Ingress brings.
        let Some(secret) = tls.secret_name.as_deref().filter(|name| !name.is_empty()) else { return };
        let secret = Name::new(&self.name.namespace, secret);
        let certificate = match self.secrets.get(&secret) {
            Some(Ok(certificate)) => certificate.clone(),
            Some(Err(cause)) => return self.report("BadCertificate", format!("the Secret {secret}: {cause}")),
            None => return self.report("BadCertificate", format!("there is no kubernetes.io/tls Secret {secret}")),
        };
        let named: Vec<_> = tls.hosts.iter().flatten().map(String::as_str).collect();
        for host in if named.is_empty() { self.own_hosts_and_any() } else { named } {
            self.site(host).certificate.get_or_insert_with(|| certificate.clone());
        }
    }

    fn site(&mut self, host: &str) -> &mut Site {
        self.routes.sites.entry(host.into()).or_default()
    }

    fn report(&mut self, reason: &'static str, message: String) {
        self.routes.problems.insert(Problem { ingress: self.name.clone(), reason, message });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_normal_path_is_absolute_and_has_no_empty_or_dot_segment_whatever_was_sent() {
        let (mut rng, pieces) = (fastrand::Rng::with_seed(1), ["/", "/", ".", "..", "a", "%2e", "%2F", "%", "%ff"]);
        for _ in 0..5000 {
            let sent: String = (0..rng.usize(..9)).map(|_| pieces[rng.usize(..pieces.len())]).collect();
            let path = String::from_utf8_lossy(&normalize(&sent)).into_owned();
            let is_plain = !path.contains("//") && path.split('/').all(|segment| !matches!(segment, "." | ".."));
            assert!(path.starts_with('/') && is_plain, "{sent} became {path}");
        }
    }
}
