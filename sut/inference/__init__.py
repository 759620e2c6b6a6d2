"""Running a trained model: answers, scores and their cost."""
