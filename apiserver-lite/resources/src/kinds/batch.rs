//! Jobs and CronJobs.

use itertools::Itertools;
use keelson_conventions::names;
use serde_json::Value;

use super::apps::{self, CONTAINERS, IMAGES, SELECTOR};
use super::{pod, schedule};
use crate::check::Field;
use crate::json::{Json, JsonMut};
use crate::metadata;
use crate::rules::{Rules, Selectable};
use crate::table::{AGE, NONE, Row, computed, counted, duration, selector_text, text};

const UID_LABELS: [&str; 2] = ["batch.kubernetes.io/controller-uid", "controller-uid"];
const NAME_LABELS: [&str; 2] = ["batch.kubernetes.io/job-name", "job-name"];
const MAX_INDEXED_PARALLELISM: i64 = 100_000;
const MAX_POLICY_RULES: usize = 20;
/// A Job's name is a label value, and the controller adds eleven characters to its CronJob's.
const MAX_CRON_JOB_NAME: usize = 52;
const JOB_CONTAINERS: &str = "spec.jobTemplate.spec.template.spec.containers";

pub(crate) static JOB: Rules = Rules {
    default: default_job,
    create: |job, _, _| generate_selector(job),
    validate: validate_job,
    validate_part: |job, _| validate_job_status(&job.field("status")),
    warnings: |job| pod::template_warnings(job, "spec.template"),
    selectable: &[Selectable::alias("status.successful", "status.succeeded").or("0")],
    columns: &[
        computed("Status", job_status),
        computed("Completions", completions),
        computed("Duration", run_time),
        AGE,
        CONTAINERS,
        IMAGES,
        SELECTOR,
    ],
    ..Rules::GENERATIONAL
};

pub(crate) static CRON_JOB: Rules = Rules {
    default: default_cron_job,
    validate: validate_cron_job,
    warnings: |cron_job| pod::template_warnings(cron_job, "spec.jobTemplate.spec.template"),
    columns: &[
        text("Schedule", "spec.schedule"),
        text("Timezone", "spec.timeZone").or(NONE),
        computed("Suspend", |row| if row.flag("spec.suspend") { "True" } else { "False" }.into()).typed("boolean"),
        counted("Active", |row| row.items("status.active").len().into()),
        computed("Last Schedule", |row| {
            row.time("status.lastScheduleTime").map_or(NONE.into(), |last| row.since(last))
        }),
        AGE,
        computed("Containers", |row| row.joined(JOB_CONTAINERS, "name")).wide(),
        computed("Images", |row| row.joined(JOB_CONTAINERS, "image")).wide(),
        computed("Selector", |row| selector_text(row, "spec.jobTemplate.spec.selector")).or(NONE).wide(),
    ],
    ..Rules::GENERATIONAL
};

fn default_job(job: &mut Value) {
    job.fill("metadata.labels", job.at("spec.template.metadata.labels").clone());
    let spec = job.slot("spec");
    if !spec.has("parallelism") {
        spec.fill("completions", 1);
    }
    spec.fill("parallelism", 1);
    spec.fill("backoffLimit", if spec.has("backoffLimitPerIndex") { i32::MAX } else { 6 });
    spec.fill("completionMode", "NonIndexed");
    spec.fill("suspend", false);
    spec.fill("manualSelector", false);
    spec.fill("podReplacementPolicy", if spec.has("podFailurePolicy") { "Failed" } else { "TerminatingOrFailed" });
    default_job_template(spec);
}

/// The part of a Job's defaults that a CronJob's template gets too.
fn default_job_template(spec: &mut Value) {
    pod::default_template(spec, "template");
    for rule in spec.items_mut("podFailurePolicy.rules") {
        rule.items_mut("onPodConditions").iter_mut().for_each(|pattern| pattern.fill("status", "True"));
    }
}

fn default_cron_job(cron_job: &mut Value) {
    let spec = cron_job.slot("spec");
    spec.fill("concurrencyPolicy", "Allow");
    spec.fill("suspend", false);
    spec.fill("successfulJobsHistoryLimit", 3);
    spec.fill("failedJobsHistoryLimit", 1);
    spec.map("jobTemplate.metadata");
    default_job_template(spec.slot("jobTemplate.spec"));
}

/// Selects by the Job's uid, so that no two Jobs ever claim the same pod.
fn generate_selector(job: &mut Value) {
    if job.flag("spec.manualSelector") {
        return;
    }
    let (name, uid) = (job.at("metadata.name").clone(), job.at("metadata.uid").clone());
    // Upstream's default shares one map between the Job and its template, so the new labels appear on both.
    let shared = job.at("metadata.labels") == job.at("spec.template.metadata.labels") && job.has("metadata.labels");
    let labels = job.map("spec.template.metadata.labels");
    for (keys, value) in [(NAME_LABELS, &name), (UID_LABELS, &uid)] {
        keys.iter().for_each(|key| _ = labels.entry(*key).or_insert(value.clone()));
    }
    job.map("spec.selector.matchLabels").entry(UID_LABELS[0]).or_insert(uid);
    if shared || job.lacks("metadata.labels") {
        job.set("metadata.labels", job.at("spec.template.metadata.labels").clone());
    }
}

fn validate_job(job: &Field) {
    let spec = job.field("spec");
    job_spec(&spec);
    spec.field("selector").require();
    metadata::label_selector(&spec.field("selector"));
    apps::selects_template(&spec);
    if job.is_update() {
        return job_change(job);
    }
    if !spec.flag("manualSelector") {
        generated_labels(job);
    }
    let last_host = format!("{}-{}", job.name(), spec.int("completions") - 1);
    if spec.text("completionMode") == "Indexed"
        && spec.int("completions") > 0
        && !names::dns_label(&last_host).is_empty()
    {
        job.field("metadata.name")
            .invalid(format_args!("will not able to create pod with invalid DNS label: {last_host}"));
    }
}

fn generated_labels(job: &Field) {
    let labels = job.field("spec.template.metadata.labels");
    for (keys, expected) in [(UID_LABELS, job.text("metadata.uid")), (NAME_LABELS, job.name())] {
        for label in keys.iter().map(|key| labels.key(key)).filter(|label| label.str() != expected) {
            label.invalid_as(labels.value.clone(), format_args!("must be '{expected}'"));
        }
    }
    let generated =
        |key: &str| labels.value[key].as_str().filter(|_| UID_LABELS.contains(&key) || NAME_LABELS.contains(&key));
    if job.selector("spec.selector").is_some_and(|selector| !selector.matches_with(generated)) {
        job.field("spec.selector").invalid("`selector` not auto-generated");
    }
}

fn job_change(job: &Field) {
    let spec = job.field("spec");
    let completions = spec.field("completions");
    if spec.text("completionMode") != "Indexed" {
        completions.immutable();
    } else if completions.is_changed() && completions.value != spec.at("parallelism") {
        completions.invalid("can only be modified in tandem with spec.parallelism");
    }
    for path in ["selector", "completionMode", "podFailurePolicy", "backoffLimitPerIndex", "managedBy", "successPolicy"]
    {
        spec.field(path).immutable();
    }
    // A queueing system steers a Job that has never run by editing where its pods may go.
    let (template, old) = (spec.field("template"), job.before());
    let mut rest = template.value.clone();
    if old.flag("spec.suspend") && !old.has("status.startTime") {
        let steering = ["spec.affinity.nodeAffinity", "spec.nodeSelector", "spec.tolerations", "spec.schedulingGates"];
        steering.iter().chain(&["metadata"]).for_each(|path| rest.copy(path, template.before()));
        if rest.lacks("spec.affinity") && template.before().lacks("spec.affinity") {
            rest.copy("spec.affinity", template.before());
        }
    }
    template.showing(&rest).immutable();
}

/// What has ended stays ended, whichever controller manages the Job.
fn validate_job_status(status: &Field) {
    status.non_negative(&["active", "succeeded", "failed", "ready", "terminating"]);
    let conditions = status.field("conditions");
    let holds = |list: &Value, kind: &str| list.items("").iter().any(|it| it["type"] == kind && it["status"] == "True");
    for kind in
        ["Complete", "Failed"].iter().filter(|kind| holds(conditions.before(), kind) && !holds(&conditions, kind))
    {
        conditions.invalid_as(*kind, format_args!("cannot disable the terminal {kind}=True condition"));
    }
    if holds(&conditions, "Complete") && holds(&conditions, "Failed") {
        conditions.invalid_as("Failed", "cannot set Complete=True and Failed=true conditions");
    }
}

fn job_spec(spec: &Field) {
    spec.non_negative(&[
        "parallelism",
        "completions",
        "activeDeadlineSeconds",
        "backoffLimit",
        "ttlSecondsAfterFinished",
    ]);
    spec.non_negative(&["backoffLimitPerIndex", "maxFailedIndexes"]);
    spec.field("completionMode").one_of(&["NonIndexed", "Indexed"]);
    indexes(spec);
    if let Some(manager) = spec.present("managedBy").filter(|manager| !manager.str().contains('/')) {
        manager.invalid(r#"must be a domain-prefixed path (such as "acme.io/foo")"#);
    }
    let has_policy = spec.has("podFailurePolicy");
    spec.field("podFailurePolicy.rules").at_most_items(MAX_POLICY_RULES);
    spec.each("podFailurePolicy.rules").take(MAX_POLICY_RULES).for_each(|rule| failure_rule(&rule, spec));
    spec.field("podReplacementPolicy").one_of(if has_policy {
        &["Failed"]
    } else {
        &["Failed", "TerminatingOrFailed"]
    });
    pod::validate_template(&spec.field("template"));
    let restart = spec.field("template.spec.restartPolicy");
    match restart.str() {
        "Always" => restart.required(r#"valid values: "OnFailure", "Never""#),
        "OnFailure" if has_policy => restart.invalid(r#"only "Never" is supported when podFailurePolicy is specified"#),
        _ => restart.one_of(&["OnFailure", "Never"]),
    }
}

fn indexes(spec: &Field) {
    if spec.has("maxFailedIndexes") && !spec.has("backoffLimitPerIndex") {
        spec.field("backoffLimitPerIndex").required("when maxFailedIndexes is specified");
    }
    if spec.text("completionMode") != "Indexed" {
        let indexed_only = ["backoffLimitPerIndex", "maxFailedIndexes", "successPolicy"];
        let given = indexed_only.iter().filter_map(|path| spec.present(path));
        return given.for_each(|field| field.invalid("requires indexed completion mode"));
    }
    let completions = spec.int("completions");
    if !spec.has("completions") {
        spec.field("completions").required("when completion mode is Indexed");
    }
    if spec.int("parallelism") > MAX_INDEXED_PARALLELISM {
        let detail = format!("must be less than or equal to {MAX_INDEXED_PARALLELISM} when completion mode is Indexed");
        spec.field("parallelism").invalid(detail);
    }
    if spec.int("maxFailedIndexes") > completions {
        spec.field("maxFailedIndexes").invalid("must be less than or equal to completions");
    }
    if spec.has("successPolicy") && spec.lacks("successPolicy.rules") {
        spec.field("successPolicy.rules")
            .required("at least one rules must be specified when the successPolicy is specified");
    }
    spec.field("successPolicy.rules").at_most_items(MAX_POLICY_RULES);
    for rule in spec.each("successPolicy.rules") {
        if rule.is_empty() {
            rule.required("at least one of succeededCount or succeededIndexes must be specified");
        }
        let count = rule.field("succeededCount");
        count.at_least(0);
        if count.int("") > completions {
            count.invalid(format_args!(
                "must be less than or equal to {completions} (the number of specified completions)"
            ));
        }
        if let Some(listed) = rule.present("succeededIndexes").filter(|list| !are_indexes(list.str(), completions)) {
            listed.invalid("error parsing succeededIndexes: expected increasing indexes and ranges below completions");
        }
    }
}

/// As in `1,3-5`.
fn are_indexes(text: &str, completions: i64) -> bool {
    let bounds = text.split(',').flat_map(|range| range.splitn(2, '-')).map(str::parse::<i64>);
    let Ok(bounds) = bounds.collect::<Result<Vec<_>, _>>() else { return false };
    [-1].iter().chain(&bounds).chain([&completions]).tuple_windows().all(|(a, b)| a < b)
}

fn failure_rule(rule: &Field, spec: &Value) {
    let action = rule.field("action");
    action.require_one_of(&["Count", "FailIndex", "FailJob", "Ignore"]);
    if action.str() == "FailIndex" && !spec.has("backoffLimitPerIndex") {
        action.invalid("requires the backoffLimitPerIndex to be set");
    }
    for pattern in rule.each("onPodConditions") {
        pattern.field("type").shaped(names::qualified_name);
        pattern.field("status").require_one_of(&["False", "True", "Unknown"]);
    }
    match (rule.present("onExitCodes"), rule.lacks("onPodConditions")) {
        (Some(codes), true) => exit_codes(&codes, spec.at("template.spec")),
        (Some(_), false) => rule.invalid("specifying both OnExitCodes and OnPodConditions is not supported"),
        (None, true) => rule.invalid("specifying one of OnExitCodes and OnPodConditions is required"),
        (None, false) => {}
    }
}

fn exit_codes(codes: &Field, pod: &Value) {
    codes.field("operator").require_one_of(&["In", "NotIn"]);
    if let Some(name) = codes.present("containerName")
        && !pod::containers(pod).any(|container| container["name"] == name.str())
    {
        name.invalid("must be one of the container or initContainer names in the pod template");
    }
    let values = codes.field("values");
    if values.is_empty() {
        values.invalid("at least one value is required");
    }
    for zero in values.each("").filter(|value| value.int("") == 0 && codes.text("operator") == "In") {
        zero.invalid("must not be 0 for the In operator");
    }
    if !values.items("").iter().is_sorted_by(|a, b| a.int("") < b.int("")) {
        values.invalid("must be ordered");
    }
}

fn validate_cron_job(cron_job: &Field) {
    let spec = cron_job.field("spec");
    let (when, zone) = (spec.field("schedule"), spec.field("timeZone"));
    if when.str().contains("TZ=") {
        when.invalid("cannot use TZ or CRON_TZ in schedule, use timeZone field instead");
    } else if when.require() {
        schedule::fault(when.str()).into_iter().for_each(|fault| when.invalid(fault));
    }
    if zone.is_set() && (zone.str().eq_ignore_ascii_case("local") || jiff::tz::TimeZone::get(zone.str()).is_err()) {
        zone.invalid(format_args!("unknown time zone {}", zone.str()));
    }
    spec.non_negative(&["startingDeadlineSeconds", "successfulJobsHistoryLimit", "failedJobsHistoryLimit"]);
    spec.field("concurrencyPolicy").require_one_of(&["Allow", "Forbid", "Replace"]);
    let job = spec.field("jobTemplate.spec");
    job_spec(&job);
    job.present("selector").iter().for_each(|selector| selector.invalid("`selector` will be auto-generated"));
    if job.flag("manualSelector") {
        job.field("manualSelector").unsupported(&["nil", "false"]);
    }
    if cron_job.name().len() > MAX_CRON_JOB_NAME {
        cron_job.field("metadata.name").invalid(format_args!("must be no more than {MAX_CRON_JOB_NAME} characters"));
    }
}

fn job_status(job: &Row) -> String {
    let states = ["Complete", "Failed", "Terminating", "Suspended", "FailureTarget", "SuccessCriteriaMet"];
    let holds = |state: &&str| if *state == "Terminating" { job.is_deleting() } else { job.is(state) };
    states.into_iter().find(holds).unwrap_or("Running").into()
}

fn completions(job: &Row) -> String {
    let succeeded = job.int("status.succeeded");
    match (job.at("spec.completions").as_i64(), job.int("spec.parallelism")) {
        (Some(wanted), _) => format!("{succeeded}/{wanted}"),
        (None, parallelism @ 2..) => format!("{succeeded}/1 of {parallelism}"),
        (None, _) => format!("{succeeded}/1"),
    }
}

fn run_time(job: &Row) -> String {
    let end = job.time("status.completionTime").unwrap_or(job.now);
    job.time("status.startTime").map(|start| duration(end.duration_since(start).as_secs())).unwrap_or_default()
}
