"""`doctor --kubernetes`: what is wrong with Ray on KubeRay or Domino. It only reads."""
