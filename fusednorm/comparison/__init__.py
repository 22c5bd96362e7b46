"""`fusednorm.compare`: is it worth it for this model?"""
