//! The functions that Kubernetes adds to the Common Expression Language, and the bound on what rules may cost.

use std::cell::Cell;
use std::cmp::Ordering;
use std::collections::HashMap;
use std::fmt::Debug;
use std::marker::PhantomData;
use std::net::IpAddr;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use cel::common::ast::{CallExpr, Expr, LiteralValue};
use cel::common::functions::Function;
use cel::common::types::DYN_TYPE;
use cel::common::value::CowVal;
use cel::objects::{Opaque, OptionalValue};
use cel::parser::Parser;
use cel::{Context, Env, ExecutionError, IdedExpr, Value, extensions};
use ipnet::IpNet;
use keelson_conventions::Quantity;
use regex::Regex;
use semver::Version;

use super::authorizer::{Decision, Question};
use super::time::{self, duration, timestamp};
use super::url::Url;
use super::{comprehensions, formats, versions};

/// Gives back its argument, after charging for its elements.
pub(super) const SPEND: &str = "@spend";
/// Stands in for `matches`, which would not read its pattern as Go does.
pub(super) const MATCHES: &str = "@matches";
/// How many elements of lists and maps all the rules of one object may visit.
const ALLOWANCE: i64 = 1_000_000;
/// How many compiled patterns are kept.
const KEPT_PATTERNS: usize = 64;

thread_local! {
    // The interpreter's functions are plain pointers, with nowhere else to keep state.
    static REMAINING: Cell<i64> = const { Cell::new(0) };
}

/// What is left for the object that this thread is validating.
pub(super) struct Allowance(PhantomData<*const ()>);

impl Allowance {
    pub(super) fn for_object() -> Self {
        REMAINING.set(ALLOWANCE);
        Self(PhantomData)
    }

    pub(super) fn is_spent(&self) -> bool {
        REMAINING.get() < 0
    }
}

/// `None` once the allowance is spent.
fn charge(elements: usize) -> Option<()> {
    REMAINING.set(REMAINING.get().saturating_sub_unsigned(elements as u64));
    (REMAINING.get() >= 0).then_some(())
}

fn spend<'b, 'v>(mut arguments: Vec<CowVal<'b, 'v>>) -> Result<CowVal<'b, 'v>, ExecutionError> {
    let size = |collection: &CowVal| collection.as_sizer().map_or(0, |sizer| i64::from(sizer.size()) as usize);
    let paid = arguments.pop().filter(|collection| charge(size(collection)).is_some());
    paid.ok_or_else(|| ExecutionError::function_error(SPEND, "the allowance is spent"))
}

static ENVIRONMENT: LazyLock<Arc<Env>> = LazyLock::new(|| {
    let mut env = Env::stdlib();
    let declared = [extensions::strings, extensions::lists, comprehensions::declare, time::declare, declare]
        .into_iter()
        .try_for_each(|extension| env.add_extension(extension));
    debug_assert!(declared.is_ok(), "{declared:?}");
    Arc::new(env)
});

pub(super) fn parser() -> Parser {
    ENVIRONMENT.parser()
}

pub(super) fn context() -> Context<'static, 'static> {
    Context::with_env(ENVIRONMENT.clone())
}

/// Whether a function of this name exists. The interpreter tells only when asked to call it.
pub(super) fn declares(call: &CallExpr) -> bool {
    let exists = |func_name: String, is_method: bool| {
        let target = is_method.then(|| Box::new(IdedExpr { id: 0, expr: Expr::Literal(LiteralValue::Null) }));
        let probe = IdedExpr { id: 0, expr: Expr::Call(CallExpr { func_name, target, args: Vec::new() }) };
        !matches!(context().resolve(&probe), Err(ExecutionError::UndeclaredReference(_)))
    };
    let (name, target) = (&call.func_name, call.target.as_ref().map(|target| &target.expr));
    !name.starts_with(char::is_alphabetic)
        || exists(name.clone(), target.is_some())
        || matches!(target, Some(Expr::Ident(namespace)) if exists(format!("{namespace}.{name}"), false))
}

/// Each line is `function` or `method`, the name, the arguments, and a body that gives `None` for wrong arguments.
macro_rules! overloads {
    ($($style:ident $name:literal ($($argument:ident),+) => $body:expr;)+) => {
        [$((stringify!($style) == "method", $name, [$(stringify!($argument)),+].len(), {
            fn call<'b, 'v>(arguments: Vec<CowVal<'b, 'v>>) -> Result<CowVal<'b, 'v>, ExecutionError> {
                invoke($name, arguments, |arguments| {
                    let [$($argument),+] = arguments else { return None };
                    Some(Value::from($body))
                })
            }
            call as Function
        })),+]
    };
}

fn invoke<'b, 'v>(
    name: &str,
    arguments: Vec<CowVal<'b, 'v>>,
    body: fn(&[Value]) -> Option<Value>,
) -> Result<CowVal<'b, 'v>, ExecutionError> {
    let arguments: Vec<_> =
        arguments.iter().map(|argument| Value::try_from(argument.as_ref())).collect::<Result<_, _>>()?;
    let result = body(&arguments)
        .ok_or_else(|| ExecutionError::function_error(name, "an argument has the wrong type or form"))?;
    Ok(CowVal::Owned(result.try_into()?))
}

fn declare(env: &mut Env) -> Result<(), cel::DeclarationError> {
    let overloads = overloads! {
        // A field of the same format has been converted already.
        function "duration" (text) => int(text).map(Value::Int).or_else(|| duration(string(text)?))?;
        function "timestamp" (text) => int(text).map(Value::Int).or_else(|| timestamp(string(text)?))?;

        method "isSorted" (items) => list(items)?.is_sorted();
        method "sum" (items) => list(items)?.iter().cloned().map(Ok).reduce(|sum, item| sum? + item?).unwrap_or(Ok(Value::Int(0))).ok()?;
        method "min" (items) => list(items)?.iter().reduce(|least, item| if item < least { item } else { least })?;
        method "max" (items) => list(items)?.iter().reduce(|most, item| if item > most { item } else { most })?;
        method "indexOf" (items, item) => list(items)?.iter().position(|other| other == item).map_or(-1, |index| index as i64);
        method "lastIndexOf" (items, item) => list(items)?.iter().rposition(|other| other == item).map_or(-1, |index| index as i64);
        method "first" (items) => optional(list(items)?.first().cloned());
        method "last" (items) => optional(list(items)?.last().cloned());
        function "sets.contains" (all, some) => shared(some, all)? == list(some)?.len();
        function "sets.intersects" (left, right) => shared(left, right)? > 0;
        function "sets.equivalent" (left, right) => (shared(left, right)?, shared(right, left)?) == (list(left)?.len(), list(right)?.len());

        function "@matches" (text, pattern) => !find_all(text, pattern, 1)?.is_empty();
        method "@matches" (text, pattern) => !find_all(text, pattern, 1)?.is_empty();
        method "find" (text, pattern) => find_all(text, pattern, 1)?.pop().unwrap_or_else(|| "".into());
        method "findAll" (text, pattern) => find_all(text, pattern, usize::MAX)?;
        method "findAll" (text, pattern, limit) => find_all(text, pattern, int(limit)?.try_into().unwrap_or(usize::MAX))?;

        function "isQuantity" (text) => string(text)?.parse::<Quantity>().is_ok();
        function "quantity" (text) => wrap(string(text)?.parse::<Quantity>().ok()?);
        method "isInteger" (amount) => Quantity::from_value(quantity(amount)?.value()) == quantity(amount)?;
        method "asInteger" (amount) => quantity(amount).filter(|amount| Quantity::from_value(amount.value()) == *amount)?.value();
        method "asApproximateFloat" (amount) => approximate(quantity(amount)?);
        method "sign" (amount) => quantity(amount)?.cmp(&Quantity::ZERO) as i64;
        method "add" (left, right) => wrap(quantity(left)? + quantity(right)?);
        method "sub" (left, right) => wrap(quantity(left)? - quantity(right)?);

        function "isSemver" (text) => versions::parse(string(text)?, false).is_some();
        function "isSemver" (text, normalize) => versions::parse(string(text)?, flag(normalize)?).is_some();
        function "semver" (text) => wrap(versions::parse(string(text)?, false)?);
        function "semver" (text, normalize) => wrap(versions::parse(string(text)?, flag(normalize)?)?);
        method "major" (version) => i64::try_from(inner::<Version>(version)?.major).ok()?;
        method "minor" (version) => i64::try_from(inner::<Version>(version)?.minor).ok()?;
        method "patch" (version) => i64::try_from(inner::<Version>(version)?.patch).ok()?;

        method "compareTo" (left, right) => order(left, right)? as i64;
        method "isLessThan" (left, right) => order(left, right)?.is_lt();
        method "isGreaterThan" (left, right) => order(left, right)?.is_gt();

        function "isIP" (text) => address(text).is_some();
        function "ip" (text) => wrap(address(text)?);
        function "ip.isCanonical" (text) => address(text)?.to_string() == string(text)?;
        method "family" (ip) => if address(ip)?.is_ipv4() { 4 } else { 6 };
        method "isLoopback" (ip) => address(ip)?.is_loopback();
        method "isUnspecified" (ip) => address(ip)?.is_unspecified();
        method "isGlobalUnicast" (ip) => is_global_unicast(address(ip)?);
        method "isLinkLocalUnicast" (ip) => is_link_local_unicast(address(ip)?);
        method "isLinkLocalMulticast" (ip) => is_link_local_multicast(address(ip)?);
        function "string" (value) => spelling(value)?;
        function "isCIDR" (text) => network(text).is_some();
        function "cidr" (text) => wrap(network(text)?);
        method "containsIP" (cidr, ip) => network(cidr)?.contains(&address(ip)?);
        method "containsCIDR" (cidr, other) => network(cidr)?.contains(&network(other)?);
        method "ip" (cidr) => wrap(network(cidr)?.addr());
        method "masked" (cidr) => wrap(network(cidr)?.trunc());
        method "prefixLength" (cidr) => i64::from(network(cidr)?.prefix_len());

        function "isURL" (text) => Url::parse(string(text)?).is_some();
        function "url" (text) => wrap(Url::parse(string(text)?)?);
        method "getScheme" (url) => inner::<Url>(url)?.scheme.as_str();
        method "getHost" (url) => inner::<Url>(url)?.host.as_str();
        method "getHostname" (url) => inner::<Url>(url)?.hostname_and_port().0;
        method "getPort" (url) => inner::<Url>(url)?.hostname_and_port().1;
        method "getEscapedPath" (url) => inner::<Url>(url)?.escaped_path.as_str();
        method "getQuery" (url) => inner::<Url>(url)?.query();

        // A format is its name.
        function "format.named" (name) => optional(formats::complaints(string(name)?, "").map(|_| name.clone()));
        method "validate" (name, text) => optional(Some(formats::complaints(string(name)?, string(text)?)?).filter(|found| !found.is_empty()).map(Value::from));

        method "path" (question, text) => narrowed(question, "path", text)?;
        method "group" (question, text) => narrowed(question, "group", text)?;
        method "resource" (question, text) => narrowed(question, "resource", text)?;
        method "subresource" (question, text) => narrowed(question, "subresource", text)?;
        method "namespace" (question, text) => narrowed(question, "namespace", text)?;
        method "name" (question, text) => narrowed(question, "name", text)?;
        method "fieldSelector" (question, text) => wrap(inner::<Question>(question)?.with_selector("fieldSelector", string(text)?));
        method "labelSelector" (question, text) => wrap(inner::<Question>(question)?.with_selector("labelSelector", string(text)?));
        method "serviceAccount" (question, namespace, name) => wrap(inner::<Question>(question)?.about_service_account(string(namespace)?, string(name)?));
        method "check" (question, verb) => wrap(inner::<Question>(question)?.check(string(verb)?)?);
        method "allowed" (decision) => inner::<Decision>(decision)?.0["allowed"] == true;
        method "reason" (decision) => inner::<Decision>(decision)?.0["reason"].as_str().unwrap_or_default();
        method "errored" (decision) => inner::<Decision>(decision)?.0["evaluationError"].is_string();
        method "error" (decision) => inner::<Decision>(decision)?.0["evaluationError"].as_str().unwrap_or_default();
    };
    for (is_method, name, arity, function) in overloads.into_iter().chain([(false, SPEND, 1, spend as Function)]) {
        let (id, arguments) =
            (format!("{name}/{arity}/{is_method}"), (usize::from(is_method)..arity).map(|_| DYN_TYPE).collect());
        if is_method {
            env.add_member_overload(name, &id, DYN_TYPE, arguments, function)?
        } else {
            env.add_overload(name, &id, arguments, function)?
        }
    }
    Ok(())
}

fn flag(value: &Value) -> Option<bool> {
    if let Value::Bool(flag) = value { Some(*flag) } else { None }
}

fn string(value: &Value) -> Option<&str> {
    if let Value::String(text) = value { Some(text) } else { None }
}

fn int(value: &Value) -> Option<i64> {
    if let Value::Int(number) = value { Some(*number) } else { None }
}

fn list(value: &Value) -> Option<&[Value]> {
    if let Value::List(items) = value { charge(items.len()).map(|()| items.as_slice()) } else { None }
}

/// How many of `some` are among `all`.
fn shared(some: &Value, all: &Value) -> Option<usize> {
    list(some)?.iter().map(|item| Some(usize::from(list(all)?.contains(item)))).sum()
}

pub(super) fn optional(value: Option<Value>) -> Value {
    Value::Opaque(Arc::new(value.map_or_else(OptionalValue::none, OptionalValue::of)))
}

/// Compiling a pattern takes far longer than matching it, and a rule in a list matches one for each item.
fn compiled(pattern: &str) -> Option<Arc<Regex>> {
    static KEPT: LazyLock<Mutex<HashMap<String, Arc<Regex>>>> = LazyLock::new(Mutex::default);
    let kept = || KEPT.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(known) = kept().get(pattern) {
        return Some(Arc::clone(known));
    }
    let (compiled, mut kept) = (Arc::new(formats::pattern(pattern).ok()?), kept());
    if kept.len() >= KEPT_PATTERNS {
        kept.clear();
    }
    kept.insert(pattern.into(), Arc::clone(&compiled));
    Some(compiled)
}

fn find_all(text: &Value, pattern: &Value, limit: usize) -> Option<Vec<Value>> {
    let pattern = compiled(string(pattern)?)?;
    Some(pattern.find_iter(string(text)?).take(limit).map(|found| found.as_str().into()).collect())
}

fn quantity(value: &Value) -> Option<Quantity> {
    inner(value).copied().or_else(|| int(value).map(Quantity::from_value))
}

/// Of two versions, or of two quantities.
fn order(left: &Value, right: &Value) -> Option<Ordering> {
    match inner::<Version>(left) {
        Some(version) => Some(version.cmp(inner(right)?)),
        None => Some(quantity(left)?.cmp(&quantity(right)?)),
    }
}

fn approximate(amount: Quantity) -> f64 {
    // Thousandths of a large amount do not fit in an integer.
    if amount.value().unsigned_abs() < 1 << 50 { amount.milli_value() as f64 / 1e3 } else { amount.value() as f64 }
}

fn address(value: &Value) -> Option<IpAddr> {
    let parsed = || string(value)?.parse::<IpAddr>().ok().filter(|address| address.to_canonical() == *address);
    inner(value).copied().or_else(parsed)
}

fn network(value: &Value) -> Option<IpNet> {
    inner(value).copied().or_else(|| string(value)?.parse().ok())
}

fn is_global_unicast(address: IpAddr) -> bool {
    let is_broadcast = matches!(address, IpAddr::V4(address) if address.is_broadcast());
    let is_local = address.is_loopback() || is_link_local_unicast(address);
    !(is_local || is_broadcast || address.is_multicast() || address.is_unspecified())
}

fn is_link_local_unicast(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    }
}

fn is_link_local_multicast(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => matches!(address.octets(), [224, 0, 0, _]),
        IpAddr::V6(address) => matches!(address.octets(), [0xff, scope, ..] if scope & 0xf == 2),
    }
}

fn spelling(value: &Value) -> Option<String> {
    let address = || inner::<IpAddr>(value).map(ToString::to_string);
    string(value).map(str::to_owned).or_else(address).or_else(|| inner::<IpNet>(value).map(ToString::to_string))
}

/// A question to the authorizer, with one more attribute.
fn narrowed(question: &Value, attribute: &str, text: &Value) -> Option<Value> {
    Some(wrap(inner::<Question>(question)?.with(attribute, string(text)?)))
}

/// A Rust value inside an expression.
#[derive(Debug, PartialEq, Eq)]
struct Wrapped<T>(T);

impl<T: Debug + Eq + Send + Sync + 'static> Opaque for Wrapped<T> {
    fn runtime_type_name(&self) -> &str {
        std::any::type_name::<T>()
    }
}

pub(super) fn wrap<T: Debug + Eq + Send + Sync + 'static>(value: T) -> Value {
    Value::Opaque(Arc::new(Wrapped(value)))
}

fn inner<T: 'static>(value: &Value) -> Option<&T> {
    if let Value::Opaque(opaque) = value { opaque.downcast_ref::<Wrapped<T>>().map(|wrapped| &wrapped.0) } else { None }
}
