name: joint_intersection
