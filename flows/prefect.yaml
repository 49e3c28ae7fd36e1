# The deployments, for both `icj serve` and `prefect deploy --all`.
name: icj
# Workers run the installed package, in an empty directory where no tasks.py can hide it.
pull: []

definitions:
  cpu: &cpu {name: icj, work_queue_name: default}
  gpu: &gpu {name: icj, work_queue_name: gpu}
  watched: &watched {fresh: true, remeasure: true, strict: true}

deployments:
  - name: nightly
    description: The main comparison on fresh data. Fails on low coverage or a regression.
    entrypoint: flows.deployed.compare
    parameters: {spec: quick, options: *watched}
    schedules: [{cron: "0 2 * * *", timezone: UTC}]
    concurrency_limit: 1
    work_pool: *cpu

  - name: nightly
    description: The leaderboard on fresh data. Fails on a failed contender or a regression.
    entrypoint: flows.deployed.leaderboard
    parameters: {spec: leaderboard, options: *watched}
    schedules: [{cron: "0 3 * * *", timezone: UTC}]
    concurrency_limit: 1
    work_pool: *cpu

  - name: weekly
    description: Retraining against prompting, timed anew. Fails when a speed-up regresses.
    entrypoint: flows.deployed.timing
    parameters: {spec: timing, options: *watched}
    schedules: [{cron: "0 4 * * 0", timezone: UTC}]
    concurrency_limit: 1
    work_pool: *cpu

  - name: daily
    description: Coverage in production. Set `file` and `target`, then activate the schedule.
    entrypoint: flows.deployed.monitor
    parameters: {spec: monitor, options: {strict: true}}
    schedules: [{cron: "0 6 * * *", timezone: UTC, active: false}]
    concurrency_limit: 1
    work_pool: *cpu

  - name: gpu
    description: Train one model and register it. One run at a time.
    entrypoint: flows.deployed.train
    parameters:
      spec: {architecture: gpt2, prior: sinusoid, dim: 1}
    concurrency_limit: 1
    work_pool: *gpu

  - name: manual
    entrypoint: flows.deployed.paper
    parameters: {spec: paper-cpu}
    work_pool: *cpu

  - name: manual
    entrypoint: flows.deployed.stability
    parameters: {spec: stability}
    work_pool: *cpu

  - name: manual
    entrypoint: flows.deployed.shift
    parameters: {spec: shift}
    work_pool: *cpu

  - name: manual
    entrypoint: flows.deployed.conditional
    parameters: {spec: conditional}
    work_pool: *cpu

  - name: manual
    entrypoint: flows.deployed.airfoil
    parameters: {spec: airfoil}
    work_pool: *cpu

  - name: manual
    entrypoint: flows.deployed.unstable
    parameters: {spec: unstable}
    work_pool: *cpu

  - name: manual
    entrypoint: flows.deployed.tables
    parameters: {spec: tables}
    work_pool: *cpu

  - name: manual
    entrypoint: flows.deployed.forecast
    parameters: {spec: forecast}
    work_pool: *cpu
