"""`fairqueue fleet`: which workers a policy needs, and keeping them running."""
