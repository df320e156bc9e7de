repo:
  namespace: flux_pmix_rs
  api: v2.0
