# Tests every change, deploys main to staging, and deploys to production when you start it by hand.
#
# In the repository's settings, make the environments `staging` and `production`. Give each the
# variables AWS_REGION and AWS_ROLE_ARN: a role that trusts GitHub's OIDC provider for that environment,
# and may deploy the stack, create its roles and read its tables.
#
# Cargo.toml must take foldstream from a git URL that the runner can read, not from a path.
# Run cargo test once, and commit Cargo.lock.
name: deploy

on:
  pull_request:
  push:
    branches: [main]
  workflow_dispatch:
    inputs:
      environment:
        description: Where to deploy
        type: choice
        options: [staging, production]

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - uses: Swatinem/rust-cache@v2
      - run: cargo test --locked
      - run: cargo run --locked -- template --check

  deploy:
    needs: test
    if: github.event_name != 'pull_request'
    runs-on: ubuntu-latest
    environment: ${{ inputs.environment || 'staging' }}
    concurrency: deploy-${{ inputs.environment || 'staging' }}
    permissions:
      contents: read
      id-token: write
    env:
      TARGET: ${{ inputs.environment || 'staging' }}
    steps:
      - uses: actions/checkout@v5
      - uses: Swatinem/rust-cache@v2
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: pip install aws-sam-cli cargo-lambda
      # Before the credentials, which would otherwise age while it compiles.
      - run: cargo build --locked && sam build --config-env "$TARGET"
      - uses: aws-actions/configure-aws-credentials@v5
        with:
          aws-region: ${{ vars.AWS_REGION }}
          role-to-assume: ${{ vars.AWS_ROLE_ARN }}
      - name: Plan, unless this is the first deploy
        run: |
          stack="{{name}}-$TARGET"
          if aws cloudformation describe-stacks --stack-name "$stack" --query 'Stacks[0].Outputs' | grep -q ViewsTableName; then
            cargo run --locked -- plan --stack "$stack"
          fi
      - run: sam deploy --config-env "$TARGET" --no-confirm-changeset
