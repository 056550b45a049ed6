//! Expressions that work on untyped objects: match conditions, admission policies, and the mapping of a token's claims.

use std::collections::{BTreeSet, HashMap};

use cel::{Context, ExecutionError, IdedExpr, Value as Cel};
use serde_json::Value;

use super::authorizer::{AccessReviews, Question};
use super::library::{self, Allowance};
use super::typing::{Scope, Ty};
use super::variables::{self, VARIABLES};
use super::{Node, rules};

/// It has the functions and the limits of a custom resource's rules.
#[derive(Debug)]
pub struct Expression {
    text: String,
    /// A stored expression that no longer compiles fails when it runs.
    compiled: Result<IdedExpr, String>,
    variables: BTreeSet<String>,
}

impl Expression {
    /// What an admission webhook's match conditions can see.
    pub const ADMISSION: &[&str] = &["request", "object", "oldObject", "authorizer"];
    /// What an admission policy's match conditions can see.
    pub const POLICY_MATCH: &[&str] = &["request", "object", "oldObject", "authorizer", "namespaceObject", "params"];
    /// What its other expressions can see.
    pub const POLICY: &[&str] =
        &["request", "object", "oldObject", "authorizer", "namespaceObject", "params", VARIABLES];

    pub fn compile(text: &str, inputs: &[&str]) -> Result<Self, String> {
        let expression = Self::stored(text, inputs);
        expression.compiled.as_ref()?;
        Ok(expression)
    }

    /// For one that compiled when it was written.
    pub fn stored(text: &str, inputs: &[&str]) -> Self {
        let scope = || Scope::new(inputs.iter().map(|name| (*name, Ty::Unknown)));
        let mut variables = BTreeSet::new();
        let compiled = rules::compile(text, &Node::default(), scope()).and_then(|mut compiled| {
            scope().infer(&compiled)?;
            variables::qualify(&mut compiled, &mut variables).map(|()| compiled)
        });
        Self { text: text.into(), compiled, variables }
    }

    /// The names of the policy's variables that it refers to.
    pub fn variables(&self) -> impl Iterator<Item = &str> {
        self.variables.iter().map(String::as_str)
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn evaluate(&self, inputs: &[(&str, &Value)]) -> Result<Value, String> {
        Evaluation::new(inputs, &AccessReviews::default()).json(self)
    }
}

/// The inputs that several expressions share, and the one allowance that they draw on. A thread has one at a time.
pub struct Evaluation<'a> {
    /// Each is converted when the first expression refers to it.
    unconverted: Vec<(&'a str, &'a Value)>,
    context: Context<'static, 'static>,
    /// Why each variable that has no value has none.
    undefined: HashMap<&'a str, String>,
    allowance: Allowance,
}

impl<'a> Evaluation<'a> {
    /// `authorizer` leaves its questions about the user of the input `request` in `reviews`, and fails until it finds
    /// their answers there.
    pub fn new(inputs: &[(&'a str, &'a Value)], reviews: &AccessReviews) -> Self {
        let mut context = library::context();
        if let Some((_, request)) = inputs.iter().find(|(name, _)| *name == "request") {
            let question = Question::new(reviews, request);
            let about_resource = library::wrap(question.about_resource_of(request));
            context.add_variable_from_value("authorizer.requestResource", about_resource);
            context.add_variable_from_value("authorizer", library::wrap(question));
        }
        context.add_variable_from_value(VARIABLES, HashMap::<String, Cel>::new());
        Self { unconverted: inputs.into(), context, undefined: HashMap::new(), allowance: Allowance::for_object() }
    }

    /// Gives later expressions `variables.NAME`. If it cannot be evaluated, only those that need it fail.
    pub fn define(&mut self, name: &'a str, expression: &Expression) {
        match self.run(expression) {
            Ok(value) => self.context.add_variable_from_value(format!("{VARIABLES}.{name}"), value),
            Err(why) => _ = self.undefined.insert(name, why),
        }
    }

    /// Whether all of some match conditions hold. One that is false outweighs one that fails.
    pub fn all_hold(&mut self, conditions: &[Expression]) -> Result<bool, String> {
        let mut outcome = Ok(true);
        for condition in conditions {
            match self.holds(condition) {
                Ok(true) => {}
                Ok(false) => return Ok(false),
                Err(why) => outcome = outcome.and(Err(why)),
            }
        }
        outcome
    }

    pub fn holds(&mut self, condition: &Expression) -> Result<bool, String> {
        match self.run(condition) {
            Ok(Cel::Bool(holds)) => Ok(holds),
            other => Err(blame(condition, other.err().as_deref().unwrap_or("it must evaluate to bool"))),
        }
    }

    /// A text without the space around it. Null counts as an empty one.
    pub fn text(&mut self, expression: &Expression) -> Result<String, String> {
        match self.run(expression) {
            Ok(Cel::String(text)) => Ok(text.trim().into()),
            Ok(Cel::Null) => Ok(String::new()),
            other => Err(blame(expression, other.err().as_deref().unwrap_or("it must evaluate to a string or null"))),
        }
    }

    fn json(&mut self, expression: &Expression) -> Result<Value, String> {
        to_json(&self.run(expression)?).ok_or_else(|| "it must evaluate to a bool, a string or a list".into())
    }

    fn run(&mut self, expression: &Expression) -> Result<Cel, String> {
        let compiled = expression.compiled.as_ref()?;
        let references = compiled.references();
        for (name, value) in self.unconverted.extract_if(.., |(name, _)| references.has_variable(name)) {
            self.context.add_variable_from_value(name, rules::convert(None, value));
        }
        match self.context.resolve(compiled) {
            _ if self.allowance.is_spent() => Err("it ran out of cost budget".into()),
            Ok(value) => Ok(value),
            Err(ExecutionError::NoSuchKey(key)) => match self.undefined.get(key.as_str()) {
                Some(why) if expression.variables.contains(key.as_str()) => {
                    Err(format!("composited variable {key:?} fails to evaluate: {why}"))
                }
                _ => Err(format!("no such key: {key}")),
            },
            Err(error) => Err(error.to_string()),
        }
    }
}

fn blame(expression: &Expression, why: &str) -> String {
    format!("expression '{}' resulted in error: {why}", expression.text)
}

fn to_json(value: &Cel) -> Option<Value> {
    match value {
        Cel::Null => Some(Value::Null),
        Cel::Bool(flag) => Some((*flag).into()),
        Cel::String(text) => Some(text.as_str().into()),
        Cel::List(items) => items.iter().map(to_json).collect(),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn policy(text: &str) -> Expression {
        Expression::compile(text, Expression::POLICY).unwrap()
    }

    #[test]
    fn a_false_condition_outweighs_one_that_fails() {
        let (request, object) = (json!({"name": "a"}), json!({"size": 2}));
        let hold = |conditions: &[&str]| {
            let inputs = [("request", &request), ("object", &object), ("oldObject", &Value::Null)];
            let conditions: Vec<_> = conditions.iter().copied().map(policy).collect();
            Evaluation::new(&inputs, &AccessReviews::default()).all_hold(&conditions)
        };
        assert_eq!(hold(&["object.size > 1", "oldObject == null", "request.name == 'a'"]), Ok(true));
        assert_eq!(hold(&["object.colour == 'red'", "false"]), Ok(false));
        assert!(hold(&["object.colour == 'red'", "true"]).unwrap_err().ends_with("no such key: colour"));
    }

    #[test]
    fn a_variable_builds_on_earlier_ones_and_fails_only_those_that_need_it() {
        let object = json!({"spec": {"limit": "1Gi", "ports": [80, 443]}});
        let mut evaluation = Evaluation::new(&[("object", &object)], &AccessReviews::default());
        for (name, text) in [("spec", "object.spec"), ("limit", "quantity(variables.spec.limit)"), ("bad", "object.a")]
        {
            evaluation.define(name, &policy(text));
        }
        for text in [
            "variables.limit.isGreaterThan(quantity('1Mi'))",
            "has(variables.spec.ports) && !has(variables.spec.hosts)",
            "variables.spec.ports.all(port, port in variables.spec.ports)",
            "variables.spec.?hosts.orValue([]) == []",
            "variables.bad == 1 || true",
            "has(variables.spec) && has(variables.limit) && [1].all(one, has(variables.spec))",
            "variables.?spec.?limit == optional.of('1Gi')",
            "[{'a': 1}].all(variables, has(variables.a) && !has(variables.spec) && size(variables) == 1)",
            "{'k': {'a': 1}}.all(key, variables, variables.?spec.orValue(2) == 2)",
        ] {
            assert_eq!(evaluation.holds(&policy(text)), Ok(true), "{text}");
        }
        for text in ["variables.bad == 1", "has(variables.bad)", "variables.?bad.hasValue()"] {
            let failure = evaluation.holds(&policy(text)).unwrap_err();
            assert!(failure.ends_with(r#"composited variable "bad" fails to evaluate: no such key: a"#), "{failure}");
        }
    }

    #[test]
    fn variables_are_reached_only_by_name() {
        let expression = policy("has(variables.a) && variables.?b.hasValue() && [1].all(x, variables.c.d == x)");
        assert_eq!(Vec::from_iter(expression.variables()), ["a", "b", "c"]);
        for text in ["variables['a']", "'a' in variables", "size(variables) > 0", "variables.all(name, true)"] {
            let refusal = Expression::compile(text, Expression::POLICY).unwrap_err();
            assert_eq!(refusal, "'variables' must be followed by a field's name", "{text}");
        }
    }
}
