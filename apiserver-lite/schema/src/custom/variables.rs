//! An admission policy's `variables`. Each is a name of its own to the interpreter, `variables.NAME`, so that defining
//! one copies no other. Nothing holds them all, so every way to reach one is spelled as that name.

use std::collections::BTreeSet;
use std::mem::take;

use cel::IdedExpr;
use cel::common::ast::operators::{CONDITIONAL, EQUALS, OPT_SELECT};
use cel::common::ast::{Expr, LiteralValue, SelectExpr};

use super::comprehensions::{call, flag, node};
use super::rules::parts;

pub(super) const VARIABLES: &str = "variables";

/// Adds the names of the variables that the expression refers to to `used`.
pub(super) fn qualify(expression: &mut IdedExpr, used: &mut BTreeSet<String>) -> Result<(), String> {
    match &mut expression.expr {
        Expr::Select(select) if is_variables(&select.operand) => {
            used.insert(select.field.clone());
            if take(&mut select.test) {
                // It is there, unless it fails.
                let is_null = call(EQUALS, [take(expression), node(Expr::Literal(LiteralValue::Null))]);
                *expression = call(CONDITIONAL, [is_null, flag(true), flag(true)]);
            }
            return Ok(());
        }
        Expr::Call(written) if written.func_name == OPT_SELECT => {
            if let [operand, IdedExpr { expr: Expr::Literal(LiteralValue::String(name)), .. }] = &mut written.args[..]
                && is_variables(operand)
            {
                let select = SelectExpr { operand: Box::new(take(operand)), field: name.inner().into(), test: false };
                *expression = call("optional.of", [node(Expr::Select(select))]);
            }
        }
        // The loop's own variable hides the policy's.
        Expr::Comprehension(fold) if fold.iter_var == VARIABLES || fold.accu_var == VARIABLES => {
            return qualify(&mut fold.iter_range, used).and_then(|()| qualify(&mut fold.accu_init, used));
        }
        Expr::Ident(name) if name == VARIABLES => return Err("'variables' must be followed by a field's name".into()),
        _ => {}
    }
    parts(&mut expression.expr).into_iter().try_for_each(|part| qualify(part, used))
}

fn is_variables(expression: &IdedExpr) -> bool {
    matches!(&expression.expr, Expr::Ident(name) if name == VARIABLES)
}
