"""`fairqueue demo --console`: a made-up service that renders documents and sends webhooks."""
