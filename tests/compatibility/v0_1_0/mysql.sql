CREATE TABLE orchestrator_version (
    version_num VARCHAR(32) NOT NULL, 
    CONSTRAINT orchestrator_version_pkc PRIMARY KEY (version_num)
);

-- Running upgrade  -> 0001

CREATE TABLE orchestrator_runs (
    id VARCHAR(36) NOT NULL, 
    flow VARCHAR(255) NOT NULL, 
    version INTEGER NOT NULL, 
    step VARCHAR(255) NOT NULL, 
    queue VARCHAR(255) NOT NULL, 
    root_id VARCHAR(36) NOT NULL, 
    created_at DATETIME(6) NOT NULL, 
    updated_at DATETIME(6) NOT NULL, 
    status VARCHAR(16) NOT NULL, 
    phase VARCHAR(16) NOT NULL, 
    label VARCHAR(511), 
    visit BIGINT NOT NULL, 
    tick BIGINT NOT NULL, 
    step_no BIGINT NOT NULL, 
    attempt BIGINT NOT NULL, 
    state LONGTEXT NOT NULL, 
    context LONGTEXT, 
    result LONGTEXT, 
    reason LONGTEXT, 
    error_type VARCHAR(255), 
    progress_done BIGINT, 
    progress_total BIGINT, 
    hero_type VARCHAR(255), 
    hero_id VARCHAR(255), 
    run_key VARCHAR(255), 
    unique_key VARCHAR(64), 
    wanted_key VARCHAR(64), 
    parent_id VARCHAR(36), 
    parent_visit BIGINT, 
    child_no INTEGER, 
    schedule VARCHAR(255), 
    scheduled_for DATETIME(6), 
    priority INTEGER, 
    timeout DOUBLE, 
    fence BIGINT NOT NULL, 
    revision BIGINT NOT NULL, 
    ticket BIGINT, 
    worker VARCHAR(255), 
    task_id VARCHAR(255), 
    claim BIGINT, 
    sends INTEGER NOT NULL, 
    due_at DATETIME(6), 
    send_at DATETIME(6), 
    resend_at DATETIME(6), 
    claimed_at DATETIME(6), 
    entered_at DATETIME(6), 
    deadline_at DATETIME(6), 
    ended_at DATETIME(6), 
    memo LONGTEXT NOT NULL, 
    PRIMARY KEY (id), 
    CONSTRAINT orchestrator_runs_status_valid CHECK ((status IN ('ready', 'running', 'waiting', 'paused') AND ended_at IS NULL) OR (status IN ('finished', 'failed', 'cancelled') AND ended_at IS NOT NULL))
)CHARSET=utf8mb4 COLLATE utf8mb4_bin;

CREATE INDEX orchestrator_runs_ended ON orchestrator_runs (ended_at);

CREATE UNIQUE INDEX orchestrator_runs_unique ON orchestrator_runs (unique_key);

CREATE INDEX orchestrator_runs_schedule ON orchestrator_runs (schedule, status);

CREATE INDEX orchestrator_runs_error ON orchestrator_runs (error_type, status, id);

CREATE INDEX orchestrator_runs_send ON orchestrator_runs (send_at);

CREATE INDEX orchestrator_runs_resend ON orchestrator_runs (queue, resend_at);

CREATE INDEX orchestrator_runs_flow ON orchestrator_runs (flow, status, id);

CREATE INDEX orchestrator_runs_step ON orchestrator_runs (step, status, id);

CREATE INDEX orchestrator_runs_wanted ON orchestrator_runs (wanted_key);

CREATE INDEX orchestrator_runs_status ON orchestrator_runs (status, id);

CREATE INDEX orchestrator_runs_key ON orchestrator_runs (run_key, id);

CREATE INDEX orchestrator_runs_parent ON orchestrator_runs (parent_id, parent_visit, child_no);

CREATE INDEX orchestrator_runs_hero ON orchestrator_runs (hero_id, id);

CREATE TABLE orchestrator_history (
    id BIGINT NOT NULL AUTO_INCREMENT, 
    run_id VARCHAR(36) NOT NULL, 
    kind VARCHAR(16) NOT NULL, 
    step VARCHAR(255) NOT NULL, 
    visit BIGINT NOT NULL, 
    outcome VARCHAR(16) NOT NULL, 
    hook VARCHAR(16), 
    tick BIGINT, 
    attempt BIGINT, 
    detail LONGTEXT, 
    error LONGTEXT, 
    error_type VARCHAR(255), 
    traceback LONGTEXT, 
    output LONGTEXT, 
    actor VARCHAR(255), 
    worker VARCHAR(255), 
    task_id VARCHAR(255), 
    started_at DATETIME(6), 
    ended_at DATETIME(6) NOT NULL, 
    PRIMARY KEY (id)
)CHARSET=utf8mb4 COLLATE utf8mb4_bin;

CREATE INDEX orchestrator_history_run ON orchestrator_history (run_id, id);

CREATE TABLE orchestrator_inbox (
    id BIGINT NOT NULL AUTO_INCREMENT, 
    run_id VARCHAR(36) NOT NULL, 
    kind VARCHAR(16) NOT NULL, 
    name VARCHAR(255), 
    payload LONGTEXT, 
    visit BIGINT, 
    dedupe VARCHAR(64), 
    state VARCHAR(8) NOT NULL, 
    delivery BIGINT, 
    created_at DATETIME(6) NOT NULL, 
    pending_since DATETIME(6), 
    PRIMARY KEY (id)
)CHARSET=utf8mb4 COLLATE utf8mb4_bin;

CREATE INDEX orchestrator_inbox_run ON orchestrator_inbox (run_id, state, delivery, id);

CREATE UNIQUE INDEX orchestrator_inbox_dedupe ON orchestrator_inbox (dedupe);

CREATE INDEX orchestrator_inbox_pending ON orchestrator_inbox (pending_since);

CREATE TABLE orchestrator_events (
    id BIGINT NOT NULL AUTO_INCREMENT, 
    name VARCHAR(255) NOT NULL, 
    event_key VARCHAR(255), 
    topic VARCHAR(64) NOT NULL, 
    payload LONGTEXT, 
    dedupe VARCHAR(64), 
    state VARCHAR(8) NOT NULL, 
    created_at DATETIME(6) NOT NULL, 
    PRIMARY KEY (id)
)CHARSET=utf8mb4 COLLATE utf8mb4_bin;

CREATE INDEX orchestrator_events_state ON orchestrator_events (state, created_at);

CREATE INDEX orchestrator_events_topic ON orchestrator_events (topic, state);

CREATE UNIQUE INDEX orchestrator_events_dedupe ON orchestrator_events (dedupe);

CREATE TABLE orchestrator_subscriptions (
    id BIGINT NOT NULL AUTO_INCREMENT, 
    run_id VARCHAR(36) NOT NULL, 
    visit BIGINT NOT NULL, 
    name VARCHAR(255) NOT NULL, 
    topic VARCHAR(64) NOT NULL, 
    PRIMARY KEY (id)
)CHARSET=utf8mb4 COLLATE utf8mb4_bin;

CREATE INDEX orchestrator_subscriptions_run ON orchestrator_subscriptions (run_id);

CREATE INDEX orchestrator_subscriptions_topic ON orchestrator_subscriptions (topic, id);

CREATE TABLE orchestrator_workers (
    id VARCHAR(36) NOT NULL, 
    name VARCHAR(255) NOT NULL, 
    seen_at DATETIME(6) NOT NULL, 
    listed_at DATETIME(6) NOT NULL, 
    report LONGTEXT NOT NULL, 
    PRIMARY KEY (id)
)CHARSET=utf8mb4 COLLATE utf8mb4_bin;

CREATE TABLE orchestrator_limits (
    bucket VARCHAR(64) NOT NULL, 
    concurrency INTEGER, 
    starts INTEGER, 
    period DOUBLE, 
    used_at DATETIME(6) NOT NULL, 
    PRIMARY KEY (bucket)
)CHARSET=utf8mb4 COLLATE utf8mb4_bin;

CREATE INDEX orchestrator_limits_used ON orchestrator_limits (used_at);

CREATE TABLE orchestrator_tickets (
    id BIGINT NOT NULL AUTO_INCREMENT, 
    bucket VARCHAR(64) NOT NULL, 
    run_id VARCHAR(36) NOT NULL, 
    state VARCHAR(8) NOT NULL, 
    free_at DATETIME(6), 
    PRIMARY KEY (id)
)CHARSET=utf8mb4 COLLATE utf8mb4_bin;

CREATE INDEX orchestrator_tickets_line ON orchestrator_tickets (bucket, state, id);

CREATE INDEX orchestrator_tickets_free ON orchestrator_tickets (bucket, free_at);

CREATE TABLE orchestrator_schedules (
    name VARCHAR(255) NOT NULL, 
    spec VARCHAR(255) NOT NULL, 
    handled_until DATETIME(6) NOT NULL, 
    last_run_id VARCHAR(36), 
    skips INTEGER NOT NULL, 
    last_skipped_at DATETIME(6), 
    error LONGTEXT, 
    PRIMARY KEY (name)
)CHARSET=utf8mb4 COLLATE utf8mb4_bin;

CREATE TABLE orchestrator_pipelines (
    id VARCHAR(255) NOT NULL, 
    version INTEGER NOT NULL, 
    created_at DATETIME(6) NOT NULL, 
    updated_at DATETIME(6) NOT NULL, 
    name VARCHAR(255), 
    description LONGTEXT, 
    trigger_kind VARCHAR(8) NOT NULL, 
    trigger_when VARCHAR(255), 
    timezone VARCHAR(255), 
    active BOOL NOT NULL, 
    PRIMARY KEY (id)
)CHARSET=utf8mb4 COLLATE utf8mb4_bin;

CREATE TABLE orchestrator_pipeline_versions (
    pipeline_id VARCHAR(255) NOT NULL, 
    version INTEGER NOT NULL, 
    source LONGTEXT NOT NULL, 
    document LONGTEXT NOT NULL, 
    saved_by VARCHAR(255), 
    created_at DATETIME(6) NOT NULL, 
    PRIMARY KEY (pipeline_id, version)
)CHARSET=utf8mb4 COLLATE utf8mb4_bin;

INSERT INTO orchestrator_version (version_num) VALUES ('0001');
